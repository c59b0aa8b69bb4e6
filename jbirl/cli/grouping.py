"""Options in groups, which commands share and `--help` lists under headings."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from typer.core import TyperCommand

import jbirl as jb
from jbirl.cli.options import number_or_prior


@dataclasses.dataclass
class Group:
    """Each field is an option, annotated as Typer would have a parameter, or is another group."""

    heading: ClassVar[str] = "Options"

    def __init_subclass__(cls, heading: str = "Options") -> None:
        cls.heading = heading

    @property
    def files(self) -> list[Path]:
        """All that its options name."""
        inner = (file for value in vars(self).values() if isinstance(value, Group) for file in value.files)
        return [*(value for value in vars(self).values() if isinstance(value, Path)), *inner]

    def setting(self, name: str) -> float | str | None:
        """An option that takes a number or a prior."""
        return None if (text := getattr(self, name)) is None else number_or_prior(text, flag(name))

    def require(self, file: str, *dependants: str) -> None:
        """Refuse these options without the one that names that file."""
        if getattr(self, file) is None:
            self.refuse(f"has no meaning without {flag(file)} FILE", *dependants)

    def refuse(self, cause: str, *names: str) -> None:
        """If any of these options is given."""
        for name in names:
            if (value := getattr(self, name)) is not None and value is not False and value != []:
                raise jb.InputError(f"{flag(name)} {cause}")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def in_groups(command: Callable[..., None]) -> Callable[..., None]:
    """For a command with parameters that are groups: Typer sees their options, and the command gets them together."""

    @functools.wraps(command)
    def with_flat_options(**values: Any) -> None:
        _called(command, values)

    options = list(_options(command, "Output"))
    vars(with_flat_options).update(
        __signature__=inspect.Signature([option for option, _ in options]),
        headings={option.name: heading for option, heading in options},
    )
    with_flat_options.__annotations__ = {option.name: option.annotation for option, _ in options}
    return with_flat_options


class GroupedHelp(TyperCommand):
    """Lists the options under headings. Typer's own panels need Rich, which is slow to load."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if not (headings := getattr(self.callback, "headings", None)):
            return super().format_options(ctx, formatter)
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups.setdefault(headings.get(parameter.name, "Output"), []).append(record)
        for heading, records in groups.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _parameters(maker: Callable[..., Any]) -> list[inspect.Parameter]:
    """Of a command, or of a group's constructor."""
    kinds = typing.get_type_hints(maker, include_extras=True)
    parameters = inspect.signature(maker).parameters.values()
    return [one.replace(annotation=kinds[one.name], kind=inspect.Parameter.KEYWORD_ONLY) for one in parameters]


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Group)


def _options(maker: Callable[..., Any], heading: str) -> Iterator[tuple[inspect.Parameter, str]]:
    for one in _parameters(maker):
        yield from _options(one.annotation, one.annotation.heading) if _is_group(one) else [(one, heading)]


def _called(maker: Callable[..., Any], values: dict[str, Any]) -> Any:
    arguments = _parameters(maker)
    return maker(
        **{one.name: _called(one.annotation, values) if _is_group(one) else values[one.name] for one in arguments}
    )

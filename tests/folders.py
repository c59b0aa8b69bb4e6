from pathlib import Path


def contents(folder="."):
    """Everything below a folder, to show that nothing was written."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}

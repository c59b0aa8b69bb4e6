"""Large worlds with certain moves, whose values move patch by patch. `test_kernels.py` has the test of one step."""

import jax
import numpy as np
import pytest
from cases import assert_agrees, random_mdp

import jbirl as jb
from jbirl import paths
from jbirl.core.tracing import in_precision
from jbirl.fast.patches import Patches


@pytest.fixture
def patches_at_any_size(monkeypatch):
    monkeypatch.setattr(paths, "MIN_PATCHED_STATES", 0)


def walks_in(mdp, episodes, **model):
    demos = jb.simulate(jax.random.key(0), mdp, jb.uniform_policy(mdp), episodes=episodes, steps=4)
    return jb.Problem(mdp, demos, **model)


@pytest.mark.usefixtures("patches_at_any_size")
@pytest.mark.parametrize(("seed", "on"), [(0, "occupying"), (1, "arrival"), (2, "occupying")])
def test_a_turn_changes_each_term_through_one_patch_and_the_terms_make_up_the_density(seed, on):
    mdp, generator = random_mdp(seed, states=30, successors=1, terminal=2), np.random.default_rng(seed)
    target = paths.targets_of(walks_in(mdp, 5, reward_on=on), follows_gradients=True)[0]
    moved, felt, sizes = target.patches.moved, target.patches.felt, target.patches.sizes
    assert (np.take_along_axis(sizes, moved, axis=1) == 1).any(axis=0).all() and sizes.max() > 2
    values, blank = generator.normal(size=(30, 1)), np.zeros((*target.successors.state.shape, 1))
    with jax.enable_x64(True):
        target = in_precision(target)
        energies = jax.jit(lambda values: target.energies(values, blank))
        for turn, patch in np.argwhere(sizes):
            shifted = values + (moved[turn] == patch)[:, None]
            assert (energies(shifted) == energies(values))[felt[turn] != patch].all()
        # An eased target in values has no Jacobian.
        both, plain = jax.numpy.asarray(generator.normal(size=(30, 2))), super(type(target), target).eased(True)
        expected = np.diff(plain.evaluate(both, 0 * both).log_density)
        assert -np.diff(target.energies(both, blank).sum(0)) == pytest.approx(expected)


def test_a_world_in_which_all_states_are_close_has_no_patches():
    problem = walks_in(random_mdp(0, states=80, actions=40, successors=1), 5)
    assert Patches.of(problem, np.ones(80, bool), 1.0) is None


@pytest.mark.parametrize(
    ("size", "model", "name"),
    [
        (18, {}, "patches"),
        (18, {"prior": "uniform:-2,2"}, "patches"),
        (10, {}, "values"),
        (18, {"expert": jb.Boltzmann("uniform:0.5,2")}, "values"),
        (18, {"expert": jb.Boltzmann(lapse=0.1)}, "values"),
    ],
)
def test_where_patches_are_taken(size, model, name):
    problem = walks_in(jb.grid_world(size, slip=0), 50, **model)
    assert paths.targets_of(problem, follows_gradients=True)[0].name == name


@pytest.mark.slow
@pytest.mark.usefixtures("patches_at_any_size")
@pytest.mark.parametrize("model", [{}, {"prior": "uniform:-2,2", "reward_on": "arrival"}])
def test_patches_agree_with_nuts_and_resume(model, tmp_path):
    problem, key = walks_in(jb.grid_world(3, slip=0, discount=0.8), 6, **model), jax.random.key(0)
    broken = jb.sample(key, problem, max_draws=20, allow_unconverged=True, progress=False)
    jb.save_run(broken, tmp_path)
    ours = jb.sample(key, problem, resume=jb.load_run(tmp_path, allow_unconverged=True), progress=False)
    assert ours.checkpoint.counters.target == "patches"
    np.testing.assert_array_equal(ours.draws, jb.sample(key, problem, progress=False).draws[:, : ours.draws.shape[1]])
    theirs = jb.sample(key, problem, jb.NUTS(), ess=3000, progress=False)
    assert_agrees(ours, theirs.mean, theirs.sd, theirs.sd / np.sqrt(theirs.diagnostics.ess_bulk))


@pytest.mark.slow
@pytest.mark.usefixtures("patches_at_any_size")
def test_a_warm_start_takes_the_patches_of_its_own_data():
    few, more = (walks_in(jb.grid_world(5, slip=0, discount=0.8), episodes) for episodes in (1, 30))
    earlier = jb.sample(jax.random.key(0), few, progress=False)
    warm = jb.sample(jax.random.key(0), more, warm_start=earlier, progress=False)
    patches = len(paths.targets_of(more, follows_gradients=True)[0].patches.places[0])
    assert earlier.checkpoint.arrays["state.stretch"].shape[1] != patches
    assert warm.checkpoint.arrays["state.stretch"].shape[1] == patches


@pytest.mark.slow
@pytest.mark.long
def test_patches_give_way_at_a_discount_near_1():
    """Where a loop pays, values are then a hundred times as wide as elsewhere."""
    mdp, expert = jb.grid_world(18, slip=0, discount=0.99), jb.Boltzmann(5.0)
    policy = expert.policy(mdp, np.random.default_rng(0).normal(size=mdp.n_states))
    problem = jb.Problem(mdp, jb.simulate(jax.random.key(0), mdp, policy, episodes=100, steps=10), expert=expert)
    assert "patches" in jb.sample(jax.random.key(0), problem, chains=8, progress=False).checkpoint.counters.forecasts

"""The hierarchy: its density against plain NumPy and NumPyro, and its posterior against nested quadrature."""

import dataclasses
import functools
import pickle

import cases
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit

import jbirl as jb
from jbirl.fast.routes.likelihood import likelihood as route_likelihood
from jbirl.fast.subjects.products import ProductTarget
from jbirl.paths import targets_of

NAMES = "abcdef"
# Subjects with next to no data, and with much.
DECISIONS = 2, 3, 6, 20, 300, 3000
SHORE = jb.Features([[0.0], [0.0], [1.0]], ["shore"])
GROUPS = jb.Covariates(NAMES, {"group": ["old", "young"] * 3})


def counts_of(mdp, policy, decisions, rng):
    return np.array([rng.multinomial(decisions, row) if row.any() else 0 * row for row in policy], int)


def study(counts, mdp=None):
    subject, state, action = np.nonzero(counts)
    who = {"subject": subject, "subjects": NAMES}
    return jb.Demonstrations.from_positions(mdp or cases.ferry(), state, action, count=counts[counts > 0], **who)


@functools.cache
def ferry_counts(weights=(1.0,) * 6, discounts=(0.9,) * 6):
    rng, counts = np.random.default_rng(0), []
    for weight, discount, decisions in zip(weights, discounts, DECISIONS, strict=True):
        logits = 4 * cases.swept_q(cases.ferry(discount), [weight * SHORE.values[:, 0]])[0, :2]
        policy = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        counts.append(counts_of(cases.ferry(), [*policy, np.zeros(3)], decisions, rng))
    return np.array(counts)


def likelihoods(counts, weights, discount=0.9, alpha=4.0):
    """[subjects, weights], up to a factor. Q is proportional to the weight on each side of 0."""
    up, down = cases.swept_q(cases.ferry(discount), [SHORE.values[:, 0], -SHORE.values[:, 0]])[:, :2].clip(-1e9)
    logits = alpha * np.where(weights[:, None, None] > 0, up, down) * np.abs(weights)[:, None, None]
    logits = np.where(cases.ferry().legal[:2], logits, -1e9)
    return np.einsum("nsa,wsa->nw", counts[:, :2], logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def masses(centre, sd, edges):
    """Of a normal between the edges, of which the outermost stand for infinity."""
    return np.diff(stats.norm.cdf(edges[1:-1], centre[..., None], sd[..., None]), prepend=0, append=1)


def nested_moments(head, log_prior, by_subject):
    """`by_subject` has each subject's integrals of 1, its value and its square, on the grid of the `head`."""
    log_weights = log_prior + sum(np.log(parts[0] + 1e-300) for parts in by_subject)
    weights = np.exp(log_weights - log_weights.max())
    powers = [(x, x**2) for x in head] + [parts[1:] / (parts[0] + 1e-300) for parts in by_subject]
    mean, square = np.array([[(weights * x).sum() / weights.sum() for x in pair] for pair in powers]).T
    return mean, np.sqrt(square - mean**2)


def varying_weight(weights=(1.0,) * 6):
    expert = jb.Boltzmann("uniform:2,6")
    return jb.Problem(cases.ferry(), study(ferry_counts(weights)), reward=SHORE, prior="normal:0.5,0.7", expert=expert)


def weight_by_quadrature(weights):
    edges, alphas = np.linspace(-4, 5, 1801), cases.midpoints(2, 6, 40)
    z = (edges[1:] + edges[:-1]) / 2
    typical, root = np.meshgrid(cases.midpoints(-1.5, 2.7, 210), cases.midpoints(0, 1.7, 50), indexing="ij")
    logs = np.stack([likelihoods(ferry_counts(weights), z, alpha=alpha) for alpha in alphas], -1)
    table = masses(typical, root**2, edges)
    by_subject = [np.array([table @ (np.exp(one - one.max()) * z[:, None] ** k) for k in range(3)]) for one in logs]
    log_prior = stats.norm.logpdf(typical, 0.5, 0.7) + stats.halfnorm.logpdf(root**2, scale=0.7) + np.log(root)
    return nested_moments([typical[..., None], alphas, root[..., None] ** 2], log_prior[..., None], by_subject)


@functools.cache
def fitted(weights=(1.0,) * 6):
    return jb.sample(jax.random.key(0), varying_weight(weights), ess=4000, progress=False)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("weights", [(1.0,) * 6, (0.2, 2.0, 1.0, 0.1, 1.6, 0.5)], ids=["sd near 0", "sd far from 0"])
def test_a_varying_weight_beside_a_shared_alpha_agrees_with_nested_quadrature(weights):
    assert fitted(weights).parameters[:4] == ("shore", "alpha", "sd(shore)", "shore[a]")
    cases.assert_agrees(fitted(weights), *weight_by_quadrature(weights))


@pytest.mark.slow
@pytest.mark.long
def test_the_moves_together_keep_the_spread_that_a_subjects_own_data_leave():
    # So many decisions fix α × weight, whatever the population is. The sds of the two alone would hide an error in it.
    weights, products = (0.2, 2.0, 1.0, 0.1, 1.6, 0.5), np.linspace(1, 3, 2001)
    _, sd = cases.moments(products[:, None], likelihoods(ferry_counts(weights), products, alpha=1.0)[-1])
    draws = fitted(weights).flat_draws
    np.testing.assert_allclose((draws[:, 1] * draws[:, -1]).std(), sd, rtol=0.05)


@pytest.mark.slow
@pytest.mark.long
def test_nuts_agrees_on_the_same_model():
    weights = 0.2, 2.0, 1.0, 0.1, 1.6, 0.5
    posterior = jb.sample(jax.random.key(0), varying_weight(weights), jb.NUTS(), ess=4000, progress=False)
    cases.assert_agrees(posterior, *weight_by_quadrature(weights))


@pytest.mark.slow
@pytest.mark.long
def test_a_varying_discount_with_a_group_effect_agrees_with_nested_quadrature():
    counts = ferry_counts(discounts=(0.6, 0.9, 0.55, 0.85, 0.6, 0.88))
    model = {"reward": SHORE, "prior": "uniform:0.8,1.2", "expert": jb.Boltzmann(4.0), "discount": "uniform:0.3,0.95"}
    problem = jb.Problem(cases.ferry(), study(counts), **model, vary="discount", covariates=GROUPS)
    posterior = jb.sample(jax.random.key(0), problem, ess=4000, progress=False)
    assert list(posterior.summary().index) == ["shore", "discount", "sd(discount)", "discount:group[young]"]

    edges, weights = np.linspace(-7, 9, 201), cases.midpoints(0.8, 1.2, 24)
    discounts = 0.3 + 0.65 * expit((edges[1:] + edges[:-1]) / 2)
    logs = np.stack([likelihoods(counts, weights, discount) for discount in discounts], 1)
    axes = cases.midpoints(0, 1, 36), cases.midpoints(0, 2, 24), cases.midpoints(-3.5, 4.5, 32)
    place, root, effect = np.meshgrid(*axes, indexing="ij")
    tables = [masses(logit(place) + young * effect, root**2, edges) for young in (0, 1)]
    by_subject = [
        np.array([tables[at % 2] @ (np.exp(one - one.max()) * discounts[:, None] ** k) for k in range(3)])
        for at, one in enumerate(logs)
    ]
    log_prior = stats.halfnorm.logpdf(root**2) + np.log(root) + stats.norm.logpdf(effect)
    head = [weights, *(x[..., None] for x in (0.3 + 0.65 * place, root**2, effect))]
    cases.assert_agrees(posterior, *nested_moments(head, log_prior[..., None], by_subject))


@pytest.mark.slow
@pytest.mark.long
def test_a_varying_alpha_beside_a_shared_weight_agrees_with_nested_quadrature():
    counts, model = ferry_counts((0.5, 1.5, 1.0, 0.7, 1.3, 0.8)), {"reward": SHORE, "prior": "normal:1,0.2"}
    problem = jb.Problem(cases.ferry(), study(counts), **model, expert=jb.Boltzmann("uniform:1,8"), vary="alpha")
    posterior = jb.sample(jax.random.key(0), problem, ess=4000, progress=False)

    edges, weights = np.linspace(-7, 7, 701), cases.midpoints(0.3, 1.9, 80)
    alphas = 1 + 7 * expit((edges[1:] + edges[:-1]) / 2)
    logs = likelihoods(counts, np.outer(alphas, weights).ravel(), alpha=1.0).reshape(6, len(alphas), -1)
    place, root = np.meshgrid(cases.midpoints(0, 1, 80), cases.midpoints(0, 2, 40), indexing="ij")
    table = masses(logit(place), root**2, edges)
    by_subject = [
        np.array([table @ (np.exp(one - one.max()) * alphas[:, None] ** k) for k in range(3)]) for one in logs
    ]
    log_prior = (stats.halfnorm.logpdf(root**2) + np.log(root))[..., None] + stats.norm.logpdf(weights, 1, 0.2)
    head = [weights, 1 + 7 * place[..., None], root[..., None] ** 2]
    cases.assert_agrees(posterior, *nested_moments(head, log_prior, by_subject))


@pytest.mark.parametrize(
    ("model", "held"),
    [
        ({"vary": "deck"}, [True, False, True]),
        ({"vary": "deck", "prior": dist.Dirichlet(np.ones(3))}, [True] * 3),
        ({"vary": ["deck", "alpha"], "expert": jb.Boltzmann("uniform:1,3")}, [True, False, True, False]),
        ({"vary": ["reward", "alpha"], "expert": jb.Boltzmann("uniform:1,3")}, [False, False, False, True]),
    ],
)
def test_the_centred_move_holds_every_coordinate_that_a_shared_parameter_depends_on(model, held):
    found = targets_of(jb.Problem(cases.ferry(), study(ferry_counts()), **model), follows_gradients=True)[0].is_held
    assert found[: len(held)].tolist() == held and not found[len(held) :].any()


def test_a_divergent_proposal_leaves_no_guess_that_spoils_the_next_value():
    problem = varying_weight()
    theta = problem.sample_prior(jax.random.key(0), 1).draws.T
    with jax.enable_x64(True):
        evaluate = jax.jit(lambda theta, guess: jax.device_put(problem.likelihood)(theta, guess))
        expected, guess = evaluate(theta, np.zeros((problem.likelihood.unknowns, 1)))
        np.testing.assert_allclose(evaluate(theta, evaluate(theta * 1e70, guess)[1])[0], expected, rtol=1e-9)


@pytest.mark.slow
def test_resuming_gives_the_same_draws_from_any_checkpoint(monkeypatch):
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("jbirl.inference.run.CHECKPOINT_SHARE", np.inf)
    seen, options = [], {"ess": 100, "progress": False}
    whole = jb.sample(jax.random.key(1), varying_weight(), on_checkpoint=seen.append, **options)
    assert seen[1].counters.phases and seen[-1].counters.sampled
    for checkpoint in (seen[1], seen[len(seen) // 3], seen[-1]):
        again = jb.sample(jax.random.key(1), varying_weight(), resume=checkpoint, **options)
        np.testing.assert_array_equal(again.draws, whole.draws)
    other = varying_weight().with_demos(study(ferry_counts()[::-1]))
    with pytest.raises(jb.InputError, match="the subjects"):
        jb.sample(jax.random.key(1), other, resume=whole, **options)


@pytest.mark.slow
def test_a_run_is_saved_with_its_subjects(tmp_path):
    posterior = fitted()
    jb.save_run(posterior, tmp_path)
    table = pd.read_csv(tmp_path / "by_subject.csv")
    assert list(table) == ["subject", *pd.read_csv(tmp_path / "summary.csv")]
    np.testing.assert_allclose(table["mean"], posterior.subject_draws.mean(axis=(0, 1))[:, 0], rtol=1e-5)
    for again in (jb.load_run(tmp_path), pickle.loads(pickle.dumps(posterior))):
        assert again.problem.fingerprint == posterior.problem.fingerprint
        pd.testing.assert_frame_equal(again.by_subject(), posterior.by_subject())


@pytest.mark.slow
def test_one_subject_and_a_new_one():
    posterior = fitted((0.2, 2.0, 1.0, 0.1, 1.6, 0.5))
    own = posterior.of_subject("e")
    np.testing.assert_array_equal(own.draws, posterior.draws[..., [7, 1]])
    np.testing.assert_array_equal(own.problem.demos.counts.sum(axis=1), [300, 300, 0])
    typical, _, sd = posterior.flat_draws[:, :3].T
    assert stats.kstest((posterior.of_new_subject().flat_draws[:, 0] - typical) / sd, "norm").pvalue > 1e-4


@pytest.mark.slow
def test_the_prior_is_that_of_the_specification():
    features, ages = jb.Features(np.eye(3)[:, :2], ["x", "y"]), np.array([20, 30, 35, 50, 41, 29.0])
    problem = jb.Problem(
        cases.ferry(),
        study(ferry_counts()),
        reward=features,
        prior={"x": "normal:1,3", "y": "uniform:-2,4", "sd(y)": "uniform:0,5", "x:age": "normal:1,2"},
        expert=jb.Boltzmann(dist.Gamma(3.0, 2.0)),
        vary=["alpha", "y", "x"],
        covariates=jb.Covariates(NAMES[::-1], {"age": ages[::-1]}),
    )
    assert problem.parameters[6:10] == ("cor(x,y)", "cor(x,alpha)", "cor(y,alpha)", "x:age")

    def by_hand(theta):
        typical, sd, pairs, effects, own = *theta[:12].reshape(4, 3), theta[12:].reshape(6, 3)
        linked = np.vstack([typical, own])
        linked[:, 1], linked[:, 2] = logit((linked[:, 1] + 2) / 6), np.log(linked[:, 2])
        correlation = np.array([1, *pairs])[np.array([[0, 1, 2], [1, 0, 3], [2, 3, 0]])]
        deviations = linked[1:] - linked[0] - np.outer((ages - ages.mean()) / ages.std(ddof=1), effects)
        members = stats.multivariate_normal(cov=correlation * np.outer(sd, sd)).logpdf(deviations).sum()
        members -= np.log((own[:, 1] + 2) * (4 - own[:, 1]) * own[:, 2]).sum()
        head = stats.norm.logpdf([typical[0], sd[0], sd[2], *effects], [1, 0, 0, 1, 0, 0], [3, 3, 1, 2, 1, 1]).sum()
        return members + head + stats.gamma.logpdf(typical[2], 3, scale=0.5) + np.log(np.linalg.det(correlation))

    draws = problem.sample_prior(jax.random.key(0), 4000).draws
    gaps = [problem.log_prior(theta) - by_hand(theta) for theta in draws[np.abs(draws[:, 4]) < 2][:5]]
    np.testing.assert_allclose(gaps, gaps[0], atol=1e-6)
    # Under LKJ(2) on three parameters, each correlation is Beta(2.5, 2.5).
    assert min(stats.kstest(column, stats.beta(2.5, 2.5, -1, 2).cdf).pvalue for column in draws[:, 6:9].T) > 1e-4


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("states", "kind"), [(3, "exact roots"), (3, "products"), (11, "spectral roots")])
def test_the_targets_density_is_the_problems_whatever_the_surrogates_are(states, kind, monkeypatch):
    if kind == "exact roots":
        monkeypatch.setattr("jbirl.fast.subjects.products.in_products", lambda *_: None)
    mdp, rng = cases.random_mdp(0, states), np.random.default_rng(0)
    demos = study(np.array([counts_of(mdp, jb.uniform_policy(mdp), 5, rng) for _ in range(2)]), mdp)
    expert = jb.Boltzmann("uniform:1,3", "beta:1,9,0,1")
    problem = jb.Problem(mdp, demos, expert=expert, discount="uniform:0.3,0.8", vary=["reward", "alpha", "discount"])
    assert problem.parameters[states + 3 : states + 7] == (
        "sd(reward)",
        "sd(alpha)",
        "sd(discount)",
        "cor(alpha,discount)",
    )
    theta = problem.sample_prior(jax.random.key(0), 40).draws
    target = targets_of(problem, follows_gradients=True)[0].refitted(
        theta, rng.normal(size=(states + 3, 2, 40)), np.zeros((2, 40))
    )
    if kind == "products":
        assert isinstance(target, ProductTarget)
    else:
        assert target.surrogates.stiffness is None if states == 3 else target.surrogates.stiffness.any()
    with jax.enable_x64(True):
        positions, target = target.unconstrain(theta[:3]), jax.device_put(target)
        point = jax.jit(target.evaluate)(positions.T, np.zeros((target.unknowns, 3)))
        placed = jax.jit(
            jax.jacfwd(lambda position: target._terms(*target._placed(position[:, None]), 0, 0).theta[:, 0])
        )
        jacobians = [np.linalg.slogdet(placed(position))[1] for position in positions]
    np.testing.assert_allclose(point.theta.T, theta[:3], rtol=1e-7)
    gaps = point.log_density - np.array([problem.log_density(one) for one in theta[:3]]) - np.array(jacobians)
    np.testing.assert_allclose(gaps, gaps[0], atol=0.02)


def without_cycles(seed, states):
    p = np.triu(np.random.default_rng(seed).random((2, states, states)) ** 4, 1).swapaxes(0, 1)
    return jb.MDP.from_dense(p / p.sum(axis=-1, keepdims=True).clip(1e-300), 0.9)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("make", [functools.partial(cases.random_mdp, actions=2), without_cycles])
def test_each_subject_solves_only_the_tasks_that_it_did(make):
    worlds = {f"t{at}": make(at, states) for at, states in enumerate([4, 6, 5, 30])}
    tasks, rng, rows, counts = jb.Tasks.from_worlds(worlds), np.random.default_rng(0), [], {}
    for subject, done in zip(NAMES, [[0], [0, 1], [2], [3, 0], [1]], strict=False):
        for name in (f"t{at}" for at in done):
            table = counts[subject, name] = counts_of(tasks[name], jb.uniform_policy(worlds[name]), 4, rng)
            rows += [(subject, name, *pair, table[pair]) for pair in zip(*np.nonzero(table), strict=True)]
    demos = jb.read_demonstrations(pd.DataFrame(rows, columns=["subject", "task", "state", "action", "count"]), tasks)
    problem = jb.Problem(tasks, demos, expert=jb.MaxEnt(2.0))
    theta = problem.sample_prior(jax.random.key(0), 1).draws[0]
    rewards = dict(zip(NAMES, theta[31:].reshape(-1, 30), strict=False))
    expected = sum(
        cases.dense_log_likelihood(worlds[name], table, [rewards[subject][: len(table)]], 2.0, soft=True)
        for (subject, name), table in counts.items()
    )
    np.testing.assert_allclose(problem.log_likelihood(theta), expected, rtol=1e-9)
    assert sum(group.subject.size for group in problem.likelihood.groups) <= len(counts) + 2


@pytest.mark.slow
@pytest.mark.long
def test_subjects_combine_with_a_horizon_a_habit_preferences_and_unknown_probabilities():
    mdp = dataclasses.replace(cases.ferry(1.0), unknown=True).with_horizon(4)
    first = [("quay", "sail"), ("deck", "wait"), ("deck", "sail"), ("shore", None)]
    later = [("deck", None), ("deck", "return"), ("quay", "sail"), ("quay", None)]
    rows = [
        (who, at, *step) for who, at, steps in [("a", 0, first), ("b", 0, later), ("b", 1, first)] for step in steps
    ]
    subjects, episodes, states, actions = zip(*rows, strict=True)
    demos = jb.Demonstrations.from_arrays(mdp, states, actions, episodes=episodes, subjects=subjects)
    segments = {"one": first, "two": first[:1], "three": later[1:]}
    judged = jb.Preferences.from_episodes(mdp, segments, [("one", "two"), ("three", "one", True)], subjects="cb")
    model = {"expert": jb.MaxEnt(repeat="normal:0,1"), "preferences": judged, "judge": "regret"}
    problem = jb.Problem(mdp, demos, **model, vary=["reward", "repeat"])
    theta = problem.sample_prior(jax.random.key(0), 1).draws[0]
    each = [problem.of_subject(name).log_likelihood(problem.theta_of(theta, name)) for name in "abc"]
    np.testing.assert_allclose(problem.log_likelihood(theta), sum(each), rtol=1e-9)


def test_subjects_on_routes_each_take_the_linear_path():
    town = jb.random_town(0, 3, trips=6, destinations=2)
    mdp = jb.read_mdp(town.network, 1)
    trips = town.trips.assign(subject=pd.factorize(town.trips["episode"])[0] % 3)
    model = {"reward": jb.read_features(town.features, mdp), "prior": "normal:0,5", "expert": jb.MaxEnt()}
    problem = jb.Problem(mdp, jb.read_demonstrations(trips, mdp, goal="last"), **model, population="independent")
    own = np.outer([1, 1.2, 1.5], town.truth)
    theta = np.concatenate([town.truth, np.ones(len(town.truth)), own.ravel()])
    each = [problem.of_subject(name).log_likelihood(one) for name, one in zip(problem.subjects, own, strict=True)]
    assert route_likelihood(problem.pooled) and np.isfinite(each).all()
    np.testing.assert_allclose(problem.log_likelihood(theta), sum(each), rtol=1e-10)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"vary": "speed"}, "cannot vary an unknown parameter 'speed'"),
        ({"vary": "alpha"}, "alpha cannot vary by subject, since it is not inferred"),
        ({"vary": ["none", "quay"]}, "cannot stand beside"),
        ({"vary": "none", "covariates": GROUPS}, "pools them"),
        ({"population": "correlated"}, "have no correlations"),
        ({"prior": {"sd(quay)": "uniform:0,1"}}, r"unknown parameter 'sd\(quay\)'"),
        ({"prior": {"sd(reward)": "uniform:-1,1"}}, "must lie within"),
        ({"covariates": ("abcde", {"age": range(5)})}, "subject 'f' has data but is missing"),
        ({"covariates": ("abcdefa", {"age": range(7)})}, r"row 7: the subject 'a' is listed twice \(only 1 row"),
        ({"covariates": (NAMES, {"age": [1, 2, np.nan, 4, None, 6]})}, r"'age' is empty for subject 'c' \(2 rows"),
        ({"covariates": (NAMES, {"sex": "fmfmMm"})}, "row 5: the sex level 'M' is ambiguous beside 'm'"),
        ({"covariates": (NAMES + "g", {"age": [1] * 6 + [2]})}, "'age' is constant"),
        ({"covariates": (NAMES, {"years": range(6), "months": range(12, 84, 12)})}, "'months' is a copy of 'years'"),
        ({"covariates": (NAMES, {"sex": "fmfmmm", "male": [0, 1, 0, 1, 1, 1]})}, "'male' is a copy of 'sex'"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(jb.InputError, match=cause):
        if isinstance(model.get("covariates"), tuple):
            model = {"covariates": jb.Covariates(*model["covariates"])}
        jb.Problem(cases.ferry(), study(ferry_counts()), **model)


def test_pooling_adds_the_counts_and_only_then_has_a_mode():
    pooled = jb.Problem(cases.ferry(), study(ferry_counts()), vary="none")
    plain = jb.Problem(cases.ferry(), jb.Demonstrations.from_counts(cases.ferry(), ferry_counts().sum(axis=0)))
    assert (pooled.parameters, pooled.fingerprint) == (plain.parameters, plain.fingerprint)
    with pytest.raises(jb.InputError, match="no useful mode"):
        jb.map_estimate(varying_weight())

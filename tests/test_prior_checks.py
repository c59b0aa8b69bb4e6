import dataclasses

import cases
import numpy as np
import numpyro.distributions as dist
from posteriors import posterior_of

import jbirl as jb

SIZE = 4000


def checks_of(problem, *columns):
    return jb.check_priors(posterior_of(problem, np.column_stack(columns).reshape(4, SIZE // 4, -1)))


def test_normal_prior():
    z = np.random.default_rng(0).normal(size=(3, SIZE))
    checks = checks_of(cases.ferry_problem(), z[0], 1 + 0.3 * z[1], -4 + 0.3 * z[2])
    assert checks == (("quay",), (), ("shore",))
    assert checks.messages() == [
        "The data hardly moved 'quay' from the prior.",
        "The draws of 'shore' sit far in the prior's tail; try a wider prior.",
    ]


def test_only_draws_that_pile_up_at_a_bound_press_against_it():
    rng, problem = np.random.default_rng(0), cases.ferry_problem(prior="uniform:0,100")
    kept, near, cut = rng.uniform(0, 100, SIZE), rng.normal(2, 0.2, SIZE), np.abs(rng.normal(0, 5, SIZE))
    assert checks_of(problem, kept, near, cut) == (("quay",), ("shore",), ())
    assert checks_of(problem, 100 - cut, 100 - near, kept) == (("shore",), ("quay",), ())


def test_a_lapse_rate_near_zero_is_no_alarm():
    rng, problem = np.random.default_rng(0), cases.ferry_problem(expert=jb.Boltzmann(2.0, "uniform:0,1"))
    rewards, small = rng.normal(0, 0.2, (SIZE, 3)), rng.exponential(0.01, SIZE)
    assert checks_of(problem, rewards, small).messages() == []
    assert checks_of(problem, rewards, 1 - small).at_bounds == ("lapse",)


def test_a_prior_without_an_sd():
    rng, problem = np.random.default_rng(0), cases.ferry_problem(prior=dist.Cauchy(0, 1))
    checks = checks_of(problem, rng.standard_cauchy(SIZE), rng.normal(8, 1, SIZE), rng.normal(1000, 1, SIZE))
    assert checks == (("quay",), (), ("shore",))


def test_many_names_become_a_count_even_before_convergence():
    # Large enough that the problem's own survey of the prior is too small.
    problem = jb.Problem(jb.grid_world(40))
    posterior = posterior_of(problem, np.random.default_rng(0).normal(size=(4, 500, 1600)))
    checks = jb.check_priors(dataclasses.replace(posterior, target_ess=1e9))
    assert len(checks.unmoved) > 0.99 * 1600
    (message,) = checks.messages()
    assert f"'0', '1', '2', '3' and {len(checks.unmoved) - 4:,} more from" in message

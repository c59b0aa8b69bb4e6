import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from cases import ferry_posterior, ferry_problem, opposite_hash_seeds

import jbirl as jb

ELSEWHERE = """
import pickle, sys, numpy as np
problems, posterior = pickle.load(sys.stdin.buffer)
found = [(one.log_density(np.full(len(one.parameters), 0.3)), one.fingerprint) for one in problems]
pickle.dump((found, problems, posterior.summary()), sys.stdout.buffer)
"""


@pytest.mark.slow
@pytest.mark.long
def test_problems_and_posteriors_mean_the_same_under_any_hash_seed():
    distance = np.arange(3.0)
    problems = [
        ferry_problem(prior="normal:1,5"),
        ferry_problem(prior=dist.Laplace(1.0, 5.0), expert=jb.MaxEnt("normal:1,3", dist.Beta(1.0, 4.0))),
        ferry_problem(reward=jb.RewardFunction(lambda w: jnp.exp(w * distance), "w"), prior="uniform:-1,2"),
    ]
    expected = [(one.log_density(np.full(len(one.parameters), 0.3)), one.fingerprint) for one in problems]
    for seed in opposite_hash_seeds():
        sent, environment = pickle.dumps((problems, ferry_posterior())), os.environ | {"PYTHONHASHSEED": seed}
        answer = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=sent, env=environment)
        found, problems, summary = pickle.loads(answer)
        assert found == expected
        assert summary.equals(ferry_posterior().summary())


def test_the_error_of_an_unconverged_run_crosses_with_its_draws():
    with pytest.raises(jb.NotConvergedError) as raised:
        jb.sample(jax.random.key(0), ferry_problem(), max_draws=10, progress=False)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert str(copy) == str(raised.value)
    assert jb.sample(jax.random.key(0), copy.posterior.problem, resume=copy.posterior, progress=False).converged

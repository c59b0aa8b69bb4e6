"""One small model of every kind, built from public names alone."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import jbirl as jb

STATES, ACTIONS = ["hall", "door", "yard", "exit"], ["wait", "go", "back"]
MOVES = [
    ("hall", "wait", "hall", 1.0),
    ("hall", "go", "door", 0.7),
    ("hall", "go", "hall", 0.3),
    ("door", "wait", "door", 0.6),
    ("door", "wait", "yard", 0.4),
    ("door", "go", "exit", 0.5),
    ("door", "go", "yard", 0.5),
    ("door", "back", "hall", 1.0),
    ("yard", "go", "exit", 0.8),
    ("yard", "go", "door", 0.2),
    ("yard", "back", "door", 1.0),
]
TRANSITIONS = pd.DataFrame(MOVES, columns=["state", "action", "next_state", "probability"])
CERTAIN = TRANSITIONS.drop_duplicates(["state", "action"]).assign(probability=1.0)
STEEP = pd.DataFrame([("steep", "hall", "go", "yard", 1.0)], columns=["task", *TRANSITIONS])
IN_TASKS = pd.concat([TRANSITIONS, STEEP], ignore_index=True)
FEATURES = pd.DataFrame({"state": STATES, "time": [-1.0, -1, -1, 0], "sun": [0.0, 0.2, 1, 0.5]})
ON_MOVES = TRANSITIONS.drop(columns="probability").assign(time=-1.0, fun=np.linspace(-1, 1, len(MOVES)))
SUBJECTS = pd.DataFrame({"subject": ["Al", "Bo", "Cy"], "age": [21.5, 30, 44], "hand": ["left", "right", "left"]})
COSTS = {"time": "normal:1.5,0.2", None: "normal:0,0.2"}


def walks(transitions, episodes=12, steps=5, seed=0):
    """Random ones, by three subjects who take the tasks in turn."""
    rng, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        task, state, moves = ["flat", "steep"][episode // 3 % 2], "hall", transitions
        if "task" in transitions:
            is_replaced = (moves.state == "hall") & (moves.action == "go") & moves.task.isna()
            moves = moves[~is_replaced] if task == "steep" else moves[moves.task.isna()]
        for step in range(steps):
            if not len(own := moves[moves.state == state]):
                break
            own = own[own.action == rng.choice(own.action.unique())]
            move = own.iloc[rng.choice(len(own), p=own.probability)]
            rows.append((SUBJECTS.subject[episode % 3], task, episode, step, state, move.action, move.next_state))
            state = move.next_state
    table = pd.DataFrame(rows, columns=["subject", "task", "episode", "step", "state", "action", "next_state"])
    return table if "task" in transitions else table.drop(columns="task")


def study(
    transitions=TRANSITIONS, discount=0.9, *, horizon=None, rows=None, features=None, judged=False, keep=(), **model
):
    known = transitions if "probability" in transitions else TRANSITIONS
    mdp, log = jb.read_mdp(transitions, discount, horizon=horizon), walks(known)
    demos = jb.read_demonstrations(log if rows is None else rows(log), mdp, keep=keep, expert=model.get("expert"))
    if features is not None:
        model = {"reward": jb.read_features(features, mdp), "prior": COSTS} | model
    if judged:
        pairs = pd.DataFrame({"better": [0, 4, 2, 9], "worse": [3, 1, 5, 6], "tie": [0, 0, 1, 0]})
        pairs["subject"] = SUBJECTS.subject[pairs.better % 3].to_numpy()
        model["preferences"] = jb.read_preferences(
            pairs.assign(**{name: demos.table.columns[name][:4] for name in keep}), log, demos.mdp, keep=keep
        )
    return jb.Problem(mdp, demos, **{"vary": "none"} | model)


def without_actions(log):
    return log.assign(action=log.action.where(log.step % 3 == 1))


def counted(log):
    return log.groupby(["subject", "state", "action"]).size().rename("count").reset_index()


def routes(**model):
    town = jb.random_town(0, 3)
    mdp, trips = jb.read_mdp(town.network, 1), town.trips[town.trips.episode.isin(town.trips.episode.unique()[:30])]
    trips = jb.read_demonstrations(trips.assign(subject=pd.factorize(trips.episode)[0] % 3), mdp, goal="last")
    features = jb.read_features(town.features, mdp)
    prior = {name: f"normal:{truth},0.1" for name, truth in zip(features.names, town.truth, strict=True)}
    return jb.Problem(mdp, trips, **{"reward": features, "prior": prior, "expert": jb.MaxEnt(), "vary": "none"} | model)


def curved():
    return jb.RewardFunction(lambda theta: -theta[0] * jnp.exp(theta[1] * jnp.arange(4.0) / 4), ["cost", "growth"])


def fearful():
    def believed(fear):
        table = jnp.asarray(jb.read_mdp(TRANSITIONS, 0.9).to_dense())
        return table.at[0, 1, :2].set(jnp.array([fear[0], 1 - fear[0]]))

    return jb.Beliefs(believed, {"fear": "uniform:0.1,0.9"})


ALL_INFERRED = {"alpha": "uniform:0.5,3", "lapse": "beta:1,9,0,1", "repeat": "normal:0,1"}
BUILT_IN = {
    "boltzmann": lambda: study(),
    "maxent on arrival": lambda: study(expert=jb.MaxEnt(2.0, 0.1), reward_on="arrival", prior="uniform:-2,2"),
    "certain moves": lambda: study(CERTAIN),
    "counts": lambda: study(rows=counted, prior=dist.Laplace(0.0, 1.0)),
    "all settings inferred": lambda: study(features=FEATURES, expert=jb.MaxEnt(**ALL_INFERRED)),
    "inferred discount": lambda: jb.Problem(study().mdp, study().demos, discount="uniform:0.5,0.95", vary="none"),
    "near discount 1": lambda: study(discount=0.999, features=FEATURES, expert=jb.MaxEnt()),
    "discount 1": lambda: study(discount=1, features=FEATURES),
    "horizon": lambda: study(discount=1, horizon=5, expert=jb.MaxEnt()),
    "features on moves": lambda: study(features=ON_MOVES),
    "reward function": lambda: study(reward=curved(), prior="normal:0,1"),
    "unseen actions": lambda: study(rows=without_actions),
    "unseen actions and a habit": lambda: study(rows=without_actions, expert=jb.Boltzmann(1.0, 0.05, 0.5)),
    "unknown probabilities": lambda: study(TRANSITIONS.drop(columns="probability"), features=ON_MOVES),
    "beliefs": lambda: study(beliefs=fearful()),
    "judged by return": lambda: study(judged=True, judge_alpha="uniform:0,2"),
    "judged by regret": lambda: study(judged=True, judge="regret", expert=jb.MaxEnt()),
    "tasks": lambda: study(IN_TASKS),
    "tasks with a horizon": lambda: study(IN_TASKS, horizon=6, features=FEATURES),
    "routes": lambda: routes(),
    "routes with lapses": lambda: routes(expert=jb.MaxEnt("uniform:0.8,1.5", 0.05)),
    "subjects": lambda: study(features=FEATURES, vary=None, covariates=jb.read_subjects(SUBJECTS)),
    "subjects by state": lambda: study(vary=None, rows=counted),
    "subjects in tasks": lambda: study(
        IN_TASKS, features=FEATURES, expert=jb.Boltzmann(**ALL_INFERRED), vary=["sun", "lapse"]
    ),
    "subjects who judge": lambda: study(features=FEATURES, judged=True, vary=None, population="independent"),
    "subjects on routes": lambda: routes(vary=None, population="independent"),
}


class Greedy(jb.Agent):
    """It looks one step ahead, and dislikes waiting."""

    restless = jb.Parameter("normal:0,1")

    def logits(self, memory, here):
        ahead = here.world.expected(here.world.final)[here.place]
        return self.alpha * ahead - self.restless * (jnp.arange(len(ahead)) == here.world.actions.index("wait"))


class Hesitant(jb.Agent):
    """It plans, and is less sure under a heavy load."""

    plans, soft, columns = True, True, ("load",)
    burden = jb.Parameter("uniform:0,2", 0)

    def logits(self, memory, here):
        return self.alpha * here.q / (1 + self.burden * here.columns["load"])


class Learner(jb.Agent):
    outcomes = ("tip",)
    rate = jb.Parameter("uniform:0,1", 0, 1)

    def start(self, world):
        return jnp.zeros((len(world.states), len(world.actions)))

    def logits(self, q, here):
        return self.alpha * q[here.state]

    def update(self, q, step):
        target = step.reward + step.outcomes["tip"] + step.here.world.discount * q[step.next_state].max()
        return q.at[step.state, step.action].add(self.rate * (target - q[step.state, step.action]))


class Ratings(jb.Evidence):
    states, numbers, plans = ("state",), ("rating",), True
    noise = jb.Parameter(1.0, 0)

    def log_probability(self, row, world):
        return dist.Normal(world.values[row["state"]], self.noise).log_prob(row["rating"])

    def sample(self, key, row, world):
        return {"rating": dist.Normal(world.values[row["state"]], self.noise).sample(key)}


class Shrinking(jb.Prior):
    scale = jb.Parameter("uniform:0.2,2", 0)

    def distribution(self, names):
        return dist.Normal(0.0, self.scale)


def with_columns(log):
    return log.assign(load=log.episode % 3 / 2, tip=1.0 * (log.action == "back") + 0.1 * (log.step % 2))


def rated(**settings):
    table = {"subject": ["Al", "Bo", "Bo", "Cy"], "state": ["hall", "yard", "door", "hall"], "rating": [-4, -1, -2, -5]}
    return Ratings(table, **settings)


OWN = {
    "own agent": lambda: study(IN_TASKS, expert=Greedy(lapse=0.1, repeat=0.3)),
    "own agent who reads a column": lambda: study(horizon=6, rows=with_columns, features=FEATURES, expert=Hesitant()),
    "own learners in tasks": lambda: study(
        IN_TASKS, rows=with_columns, features=FEATURES, expert=Learner(repeat=0.5), vary=["sun", "rate"]
    ),
    "own evidence of subjects": lambda: study(features=FEATURES, evidence=rated(noise="uniform:0.5,2"), vary=None),
    "own prior and a fixed weight": lambda: study(prior={None: Shrinking(), "exit": 1.0}),
}


def with_conditions(log):
    """The drug changes within episodes, and the days are unevenly apart."""
    drug = np.where((log.episode // 3 + log.step // 2) % 2, "off", "on")
    return log.assign(drug=drug, dose=1.5 * (log.episode % 4), day=np.array([1, 2, 5, 11])[log.episode // 3 % 4])


def shifted(transitions=TRANSITIONS, rows=lambda log: log, **model):
    model = {"features": FEATURES, "keep": ["drug", "dose", "day"]} | model
    return study(transitions, rows=lambda log: rows(with_conditions(log)), **model)


def with_tips(log):
    return with_columns(log).drop(columns="load")


def counted_by_day(log):
    return log.groupby(["subject", "drug", "dose", "day", "state", "action"]).size().rename("count").reset_index()


REGIMES = {
    "conditions and drift": lambda: shifted(expert=jb.MaxEnt(**ALL_INFERRED), within="lapse:drug", drift="day"),
    "subjects who judge in tasks and conditions": lambda: shifted(IN_TASKS, judged=True, vary="sun", within="drug"),
    "learners in conditions": lambda: shifted(
        rows=with_tips, expert=Learner(lapse=0.05), vary="rate", within=["drug", "sun:dose"]
    ),
    "types who judge and rate": lambda: study(features=FEATURES, judged=True, evidence=rated(), vary=None, types=2),
    "types of learner that drift": lambda: shifted(
        rows=with_tips, expert=Learner(), vary=["sun", "rate"], types=2, drift="rate:day"
    ),
    "counted types": lambda: shifted(rows=counted_by_day, vary=None, types=2, within="time:dose"),
    "switching in an unknown world": lambda: shifted(
        TRANSITIONS.drop(columns="probability"), without_actions, vary="sun", types=2, type_by="decision", within="drug"
    ),
}


def single_choices(**model):
    rng, (situation, action) = np.random.default_rng(0), np.divmod(np.arange(36), 3)
    rows = pd.DataFrame(
        {"subject": situation % 2, "situation": situation, "action": action, "cost": rng.normal(size=36)}
    )
    mdp, demos, features = jb.read_choices(rows.assign(chosen=1 * (action == situation % 3)))
    return jb.Problem(mdp, demos, reward=features, prior="normal:0,1", **model)


def turning_back():
    pairs = TRANSITIONS.drop_duplicates(["state", "action"])[["state", "action"]].assign(again=0.0)
    again = pairs.merge(TRANSITIONS[["next_state", "action"]].drop_duplicates().rename(columns={"next_state": "state"}))
    return study(features=pd.concat([pairs, again.assign(again=1.0, previous_action=again.action)]), prior="normal:0,1")


OTHERS = {
    "sarsa": lambda: study(
        rows=with_tips, expert=jb.Sarsa(outcomes="tip", trace=0.5, stickiness=0.3), prior="normal:0,1", vary=None
    ),
    "q-learners in tasks": lambda: study(
        IN_TASKS,
        rows=with_tips,
        features=FEATURES,
        expert=jb.QLearning(outcomes="tip", trace=0.5, lookahead=0.3, forgetting=0.1),
        vary=["tip", "learning_rate"],
    ),
    "single choices": lambda: single_choices(vary="none"),
    "a mixed logit": single_choices,
    "history": turning_back,
    "a sparse prior": lambda: study(prior="sparse:1"),
}
MODELS = BUILT_IN | OWN | REGIMES | OTHERS


@functools.cache
def model(name):
    return MODELS[name]()

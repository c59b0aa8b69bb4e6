// The model of the task `decks`, non-centred. Its parameters are gain, loss, learning_rate, forgetting and stickiness.
data {
  int subjects, trials, arms, covariates;
  array[subjects, trials] int choice;
  array[subjects, trials] real gain, loss;
  matrix[covariates, subjects] design;
}
transformed data {
  vector[5] scale = [2, 2, 1, 1, 1]';
}
parameters {
  vector[5] typical;
  vector<lower=0>[5] spread;
  matrix[5, covariates] effect;
  matrix[5, subjects] deviation;
}
model {
  matrix[5, subjects] own = rep_matrix(typical, subjects) + effect * design + diag_pre_multiply(spread, deviation);
  typical[{1, 2, 5}] ~ normal(0, scale[{1, 2, 5}]);
  typical[3:4] ~ logistic(0, 1);  // uniform on the scale of a rate
  spread ~ normal(0, scale);
  for (column in 1:covariates) effect[:, column] ~ normal(0, scale);
  to_vector(deviation) ~ std_normal();
  for (i in 1:subjects) {
    real rate = inv_logit(own[3, i]);
    real kept = 1 - inv_logit(own[4, i]);
    vector[arms] q = rep_vector(0, arms);
    for (t in 1:trials) {
      int arm = choice[i, t];
      real learnt = q[arm] + rate * (own[1, i] * gain[i, t] + own[2, i] * loss[i, t] - q[arm]);
      vector[arms] logits = q;
      if (t > 1) logits[choice[i, t - 1]] += own[5, i];
      arm ~ categorical_logit(logits);
      q *= kept;
      q[arm] = learnt;
    }
  }
}

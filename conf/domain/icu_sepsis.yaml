# Needs the sepsis extra. At gamma 1 a value is a probability of survival.
_target_: pacrl_torch.domains.icu_sepsis.ICUSepsis
policy: clinicians # or random, or optimal
source: random # the policy whose values give the prior
gamma: 1.0
sample:
  trajectories: 10000
  length: null
  rollouts: 2 # two from each first state keep the luck of a patient out of the error bound

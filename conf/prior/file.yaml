# The posterior that an earlier run saved.
_target_: pacrl_torch.experiments.problem.source_priors
source: false
std: 0.1
path: ???
structure: auto

# The source task, where there is one, and a list of saved posteriors.
_target_: pacrl_torch.experiments.problem.source_priors
source: null
std: 0.1
path: ???
structure: auto

defaults:
  - _self_
  - task: evaluate
  - domain: epilepsy
  - features: default
  - prior: default
  - posterior: diagonal
  - bound: two_stage
  - optimizer: default
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none

seed: 0
delta: 0.05 # the probability that the certificate is wrong
device: cpu

hydra:
  # Microseconds keep apart runs that start in the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  # A run records its config itself, once it knows that the directory is its own.
  output_subdir: null
  callbacks:
    writable:
      _target_: pacrl_torch.experiments.directory.RequireWritable

# @package _global_
# One Slurm array task for each run. Needs the sweep extra.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 2
    mem_gb: 4
    timeout_min: 30
  job:
    env_set: # Set before a run imports torch.
      OMP_NUM_THREADS: ${hydra.launcher.cpus_per_task}
      MKL_NUM_THREADS: ${hydra.launcher.cpus_per_task}
      OPENBLAS_NUM_THREADS: ${hydra.launcher.cpus_per_task}

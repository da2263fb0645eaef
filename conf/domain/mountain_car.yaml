# The prior comes from the original task.
_target_: pacrl_torch.domains.mountain_car.MountainCar
task: doubled_force # or original, or altitude
gamma: 0.9
sample:
  trajectories: 2000
  length: 10
  rollouts: 1

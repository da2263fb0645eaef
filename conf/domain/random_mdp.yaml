# A random finite process, with exact values.
_target_: pacrl_torch.domains.worlds.random_mdp
size: 30
actions: 2
branching: 3
seed: 0 # of the world, not of the sample
gamma: 0.9
reward_noise: 0.25
sample:
  trajectories: 2000
  length: 20
  rollouts: 1

# Episodes collected from a Gymnasium environment.
_target_: pacrl_torch.domains.gym.GymEpisodes
id: CartPole-v1
options: null # keywords for gymnasium.make
policy: null # module:function, from an observation to an action; null acts at random
episodes: 2000
max_steps: null # needed if episodes may never end
gamma: 0.9
reward_range: null # [low, high]; a certificate needs this or return_range
return_range: null
stationary: false
finite_horizon: null # the steps after which the task itself ends; auto takes the environment's limit
mixing_time: null
forgetting_time: null

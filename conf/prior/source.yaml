# Weights learnt on the simulator's source task.
defaults: [default, _self_]

source: true

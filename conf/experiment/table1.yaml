# @package _global_
# Table 1 of Fard et al. (2011): Mountain Car, 100 trajectories of 5 steps.
defaults:
  - override /task: transfer
  - override /domain: mountain_car
  - _self_

task:
  study: table1
  runs: 100

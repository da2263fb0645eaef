# @package _global_
# Figure 1 of Fard et al. (2011): the estimated value at the bottom of the hill.
defaults:
  - override /task: transfer
  - override /domain: mountain_car
  - _self_

task:
  study: figure1
  runs: 100

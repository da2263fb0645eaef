# No related task; neighbouring features have similar weights.
defaults: [default, _self_]

source: false
structure: smooth

# The source task, where there is one, and a list of saved posteriors.
defaults: [default, _self_]

path: ???

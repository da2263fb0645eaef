"""Everything that knows Hydra, TensorBoard or plots."""

# The paper's family between LSTD (λ = 0) and the Bayesian posterior (λ = 1).
_target_: pacrl_torch.experiments.evaluation.fits.lambda_family
lam: 0.5
empirical_std: 0.1
ridge: 0.01
learn_empirical: true # false descends λ alone, as the paper does

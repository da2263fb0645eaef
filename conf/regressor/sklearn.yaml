# Any class with fit(X, y) and predict(X). This one needs scikit-learn.
_target_: pacrl_torch.selection.regression.estimator.Estimator
estimator:
  _target_: sklearn.ensemble.HistGradientBoostingRegressor
  random_state: ${seed}
multi_output: false

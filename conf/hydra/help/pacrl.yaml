defaults:
  - default

app_name: pacrl-train
template: |
  Fit a value function to logged transitions and certify its error, or select a Q-function.

  Usage: pacrl-train [group=option ...] [key=value ...]
    pacrl-train domain=epilepsy
    pacrl-train domain=mountain_car bound=theorem3 seed=1
    pacrl-train domain=logs domain.path=FILE domain.gamma=0.9 'domain.reward_range=[0,1]'
    pacrl-train task=select domain=mountain_car
    pacrl-train sweep=joblib seed=0,1,2,3

  Groups
  $APP_CONFIG_GROUPS
  Keys, for the options given
  $CONFIG
  --hydra-help lists Hydra's own flags.

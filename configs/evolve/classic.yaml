instances:
  classic: [CartPole-v1, Acrobot-v1]

instances:
  polynomials: [Nguyen-1, Nguyen-2, Nguyen-3, Nguyen-4]
  # A control, whose tasks have less in common.
  mixed: [Nguyen-5, Nguyen-6, Nguyen-9, Nguyen-10]

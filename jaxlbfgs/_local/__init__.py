"""What the objective looks like near a point: Hessian products, differences, linear solves, noise and kinks."""

"""What gradpool.transformers, gradpool.accelerate and gradpool.lightning have in common.

Each worker is a single process to its framework. A `Pool` is its place in the job: it deals the
batches in windows, takes the steps, tells how far the job is, and sees that what rank 0 did is done
once.
"""

"""The ranks of a process group as one worker.

Only the first rank is in the job: it holds the lease, and runs the code that a lone process runs.
The others do what it asks meanwhile, and are then shown the outcome. So no two ranks ever decide
the same thing, and they cannot part.
"""

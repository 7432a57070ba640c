"""Background tasks, the order of a thread's work, and safety from signals and forks."""

"""What every back end needs of the process: threads, feeds, the operating system, and the walk of a plan."""

"""What every process of a rehearsal runs first. Standard library only."""

"""What watches a run from outside its loop: signals, hangs and the failures of other ranks."""

"""Speed and memory, as ratios within one run. Nothing is timed before its output is checked."""

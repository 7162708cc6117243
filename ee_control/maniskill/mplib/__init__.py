"""A stand-in for mplib, under ManiSkill's motion-planning solvers."""

"""The controllers that stand in for ManiSkill's. ``adapter`` says what they share."""

"""Turns, batches and bursts."""

"""Scoring a model on a survey: baselines, figures and the HTML report."""

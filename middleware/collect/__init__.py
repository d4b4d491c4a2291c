"""Stages that act in environments: collectors and the evaluator."""

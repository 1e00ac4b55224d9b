"""Trainworks against its peers on a CPU: python -m benchmarks.speed DATA"""

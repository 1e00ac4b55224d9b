"""Trainworks against transformers on one CUDA device: python -m benchmarks.gpu"""

"""Peaks, Hessians and volumes."""

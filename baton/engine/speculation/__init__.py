"""Speculative decoding. A proposer guesses some tokens, and one step of the model checks them all.

A guess is accepted only if it is the very token that the model samples there, so no answer depends on the guesses.
"""

"""The ledger's figures, as commands, exports and the API give them."""

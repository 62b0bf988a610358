"""`pleat check`: would the proxy work with these settings?"""

"""How often is "met" false, where the truth is known?"""

"""Guards: what must hold for a program to give eager's answer, from Dynamo's account to the check of each call."""

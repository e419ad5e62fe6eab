"""The first minute on a new pod: each host examines itself, the hosts share what they found, and advice follows."""

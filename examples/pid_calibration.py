"""Calibrate a PID variable on sWeighted tracks in flat data frames, and correct both kaons of a decay."""

import numpy as np
import pandas as pd

import flowmorph

rng = np.random.default_rng(1)


def generate_tracks(name, count, pid_loss=0.0):
    """Generate toy kaons, whose PIDK falls by 4 + `pid_loss` per unit of log P."""
    momentum = np.exp(rng.uniform(8.5, 11.5, count))  # MeV
    pid = rng.normal(25 - (4 + pid_loss) * np.log(momentum / 4000), 6)
    return pd.DataFrame({f"{name}_PIDK": pid, f"{name}_P": momentum, f"{name}_ETA": rng.uniform(2, 5, count)})


# A fifth of the calibration sample is background, which a sideband with negative weights cancels.
background = generate_tracks("probe", 8000, pid_loss=12).assign(sWeight=np.repeat([1.0, -1.0], 4000))
data = pd.concat([generate_tracks("probe", 16_000, pid_loss=2).assign(sWeight=1.0), background])
data = data.rename(columns={"probe_PIDK": "probe_DLLK"}).assign(probe_P=data["probe_P"].to_numpy() / 1000)

config = {
    "data": {"weight": "sWeight", "name_map": {"PIDK": "DLLK", "P": "P * 1000"}},
    "collection": "probe",
    "features": ["PIDK"],
    "conditions": ["log(P)", "ETA"],
    "fits": 1,  # this and `steps` shorten the example's training
    "steps": 300,
}
model = flowmorph.train(config, mc=generate_tracks("probe", 16_000), data=data)

signal = generate_tracks("Kplus", 50_000).join(generate_tracks("Kminus", 50_000))
signal = flowmorph.FlowCorrector(model, collection=["Kplus", "Kminus"])(signal, is_data=False)
truth = generate_tracks("Kplus", 50_000, pid_loss=2).join(generate_tracks("Kminus", 50_000, pid_loss=2))

for name, frame, suffix in (("simulation", signal, ""), ("corrected", signal, "_corr"), ("truth", truth, "")):
    passing = (frame[f"Kplus_PIDK{suffix}"] > 10) & (frame[f"Kminus_PIDK{suffix}"] > 10)
    print(f"{name:>10}: both kaons pass with an efficiency of {passing.mean():.3f}")

"""Calls a model in Triton or in `trtconv serve`. It needs only `pip install 'tritonclient[http]'`.

python client.py model --url 127.0.0.1:8000 --inputs in.npz -o out.npz
"""

import argparse
import sys
from typing import Any

import numpy as np
from tritonclient import http
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

Arrays = dict[str, Any]


def infer(client: Any, model: str, given: Arrays) -> Arrays:
    metadata, inputs = client.get_model_metadata(model), []
    for port in metadata["inputs"]:
        if port["name"] not in given:
            sys.exit(f"The input '{port['name']}' is missing.")
        array = np.asarray(given[port["name"]], triton_to_np_dtype(port["datatype"]))
        inputs.append(http.InferInput(port["name"], list(array.shape), port["datatype"]))
        inputs[-1].set_data_from_numpy(array)
    reply = client.infer(model, inputs)
    return {port["name"]: reply.as_numpy(port["name"]) for port in metadata["outputs"]}


def real_rows(outputs: Arrays) -> Arrays:
    """A point-cloud model has a fixed capacity of rows. Triton sends them all, and checks nothing."""
    for name, flag in outputs.items():
        if name.endswith("__overflow") and flag.item():
            sys.exit(f"{name}: the layer needs {flag.item()} rows. Package the model with a larger capacity.")
    return {
        name: array[: outputs[f"{name}__count"].item()] if f"{name}__count" in outputs else array
        for name, array in outputs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Calls a model in Triton or in `trtconv serve`.")
    parser.add_argument("model", help="the model's name")
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--inputs", required=True, help="an .npz file with one array for each input")
    parser.add_argument("-o", "--output", required=True, help="the .npz file to write")
    arguments = parser.parse_args()
    try:
        with http.InferenceServerClient(arguments.url.removeprefix("http://")) as client:
            outputs = real_rows(infer(client, arguments.model, dict(np.load(arguments.inputs))))
    except (InferenceServerException, OSError) as error:
        sys.exit(f"error: {error}")
    np.savez(arguments.output, **outputs)
    print(f"Wrote {arguments.output}: " + ", ".join(f"{name} {array.shape}" for name, array in outputs.items()))


if __name__ == "__main__":
    main()

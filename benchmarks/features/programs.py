"""The short programs that are timed from their start: `python programs.py NAME MODEL [ARGUMENT]`.

Each imports only what it needs, since its imports are most of its time.
"""

import sys

PROMPT = "Once upon a time"
NEW_TOKENS = 4


def our_answer(model: str) -> None:
    from serve_app import LLM

    llm = LLM(model, device="cpu", dtype="float32")
    print(llm.generate(PROMPT, max_tokens=NEW_TOKENS, temperature=0)[0].text, flush=True)


def _their_generator(name: str):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def generate() -> str:
        prompt = tokenizer(PROMPT, return_tensors="pt")
        (tokens,) = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokenizer.decode(tokens[prompt.input_ids.shape[1] :])

    return generate


def their_answer(model: str) -> None:
    print(_their_generator(model)(), flush=True)


def their_server(model: str, port: str) -> None:
    """Serve transformers with FastAPI, as a first deployment usually does."""
    import fastapi
    import uvicorn

    generate = _their_generator(model)
    app = fastapi.FastAPI()
    app.post("/v1/completions")(lambda: {"choices": [{"text": generate()}]})
    uvicorn.run(app, host="127.0.0.1", port=int(port))


def their_conversion(model: str, folder: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

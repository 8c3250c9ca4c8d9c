"""Each program of docs/gallery beside the same computation in its library's own framework.

A function here returns steps by label, a native one first. A step takes no arguments, and gives a
loss and its gradients as NumPy arrays. The tests compare the steps, and the benchmarks time them.
"""

import importlib.util
import pathlib
import sys

import numpy as np

import crossgrad as cg

FOLDER = pathlib.Path(__file__).parents[2] / "docs" / "gallery"


def program(name):
    """A new module each time, since some programs keep their weights in theirs."""
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def weights_of(network):
    return [weight.detach().numpy().copy() for weight in network.parameters()]


def in_torch(network, loss_of):
    def step():
        network.zero_grad()
        loss = loss_of()
        loss.backward()
        return [loss.detach().numpy(), *(weight.grad.numpy() for weight in network.parameters())]

    return step


def in_jax(function, *arguments):
    import jax

    arguments = jax.device_put(arguments)
    return lambda: list(map(np.asarray, jax.tree.leaves(function(*arguments))))


def perceptron(weights, x, tanh):
    first, first_bias, second, second_bias = weights
    return tanh(x @ first.T + first_bias) @ second.T + second_bias


def mjx_policy():
    import jax
    import jax.numpy as jnp
    from mujoco import mjx

    entry = program("mjx_policy")
    policy, targets = entry.make_policy(), entry.draw_targets(32)
    goals = targets.numpy()

    @jax.jit
    def frame(weights, data):
        seen = jnp.concatenate([data.qpos, 0.1 * data.qvel, 5 * goals], 1)
        data = data.replace(ctrl=perceptron(weights, seen, jnp.tanh))
        data = jax.vmap(mjx.step, (None, 0))(entry.MODEL, data)
        return data, data.site_xpos[:, 0, ::2]

    def miss(path):
        return ((path[-10:] - goals) ** 2).sum(-1).mean()

    def loss_of(weights, data):
        _, path = jax.lax.scan(lambda data, _: frame(weights, data), data, length=entry.FRAMES)
        return miss(path)

    def loss_by_frames(weights, data):
        path = []
        for _ in range(entry.FRAMES):
            data, hands = frame(weights, data)
            path.append(hands)
        return miss(jnp.stack(path))

    arguments = weights_of(policy), entry.at_rest(len(goals))
    return {
        "JAX": in_jax(jax.jit(jax.value_and_grad(loss_of)), *arguments),
        "JAX, frame by frame": in_jax(jax.value_and_grad(loss_by_frames), *arguments),
        "crossgrad": in_torch(policy, lambda: entry.loss_of(policy, targets)),
    }


def warp_policy():
    import warp as wp

    entry = program("warp_policy")
    wp.set_device("cpu")
    policy, targets = entry.make_policy(), entry.draw_targets(64)
    vectors, matrix, count = wp.array(dtype=wp.vec2), wp.array2d(dtype=float), len(targets)

    @wp.kernel
    def hidden_layer(
        state: entry.State, goals: vectors, w: matrix, b: wp.array(dtype=float), out: matrix
    ):
        i, j = wp.tid()
        total = b[j] + wp.dot(wp.vec2(w[j, 0], w[j, 1]), state.position[i])
        total += wp.dot(wp.vec2(w[j, 2], w[j, 3]), state.velocity[i])
        out[i, j] = wp.tanh(total + wp.dot(wp.vec2(w[j, 4], w[j, 5]), goals[i]))

    @wp.kernel
    def last_layer(hidden: matrix, w: matrix, b: wp.array(dtype=float), out: vectors):
        i = wp.tid()
        total = wp.vec2(b[0], b[1])
        for j in range(hidden.shape[1]):
            total += hidden[i, j] * wp.vec2(w[0, j], w[1, j])
        out[i] = total

    @wp.kernel
    def add_miss(position: vectors, goals: vectors, share: float, loss: wp.array(dtype=float)):
        wp.atomic_add(loss, 0, share * wp.length_sq(position[wp.tid()] - goals[wp.tid()]))

    def native():
        goals = wp.array(targets.numpy(), dtype=wp.vec2)
        weights = [wp.array(weight, requires_grad=True) for weight in weights_of(policy)]
        state, loss = entry.at_rest(count), wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            for frame in range(entry.FRAMES):
                hidden, after = wp.empty((count, 64), requires_grad=True), entry.at_rest(count)
                thrust = wp.empty(count, dtype=wp.vec2, requires_grad=True)
                wp.launch(hidden_layer, hidden.shape, [state, goals, *weights[:2]], [hidden])
                wp.launch(last_layer, count, [hidden, *weights[2:]], [thrust])
                wp.launch(entry.advance, count, [state, thrust], [after])
                state = after
                if frame >= entry.FRAMES - 10:
                    wp.launch(add_miss, count, [state.position, goals, 0.1 / count], [loss])
        tape.backward(loss)
        return [loss.numpy().reshape(()), *(weight.grad.numpy() for weight in weights)]

    return {"Warp": native, "crossgrad": in_torch(policy, lambda: entry.loss_of(policy, targets))}


def neural_ode():
    """Needs 64 bits. In 32, rounding moves the solver's steps, and the gradients with them."""
    import jax

    entry = program("neural_ode")
    observed = entry.observe()
    entry.network.double()
    # The solver takes more steps on a trained field.
    entry.train(observed, 30)

    def loss_of(weights, observed):
        paths = entry.integrate(lambda y: perceptron(weights, y, jax.numpy.tanh), observed[0])
        return ((paths - observed) ** 2).mean()

    def called_back():
        return (solve(observed[0]) - observed).square().mean()

    native, field = jax.jit(jax.value_and_grad(loss_of)), cg.wrap("jax", "torch")(entry.network)
    solve = cg.wrap("torch", "jax")(jax.jit(lambda start: entry.integrate(field, start)))
    return {
        "JAX": in_jax(native, weights_of(entry.network), observed.numpy()),
        "crossgrad": in_torch(entry.network, lambda: entry.loss_of(observed)),
        "crossgrad, called back": in_torch(entry.network, called_back),
    }


def lora_optax():
    """Both steps include Adam's, at a rate of zero so that they can be repeated."""
    import optax
    import torch

    entry = program("lora_optax")
    _, model, batch = entry.load()
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in adapters.values():
        # Half of them start at zero, and so would the gradients of the other half.
        torch.nn.init.normal_(weight, std=0.02)
    adam, tensors = torch.optim.AdamW(adapters.values(), 0.0), cg.convert(batch, "torch")

    def native():
        adam.zero_grad()
        loss = model(**tensors).loss
        loss.backward()
        adam.step()
        return [loss.detach().numpy(), *(adapters[name].grad.numpy() for name in sorted(adapters))]

    # With `b1=0`, the first moment is the gradient.
    net, optimizer = cg.wrap_module(model, "jax", share_frozen=True), optax.adamw(0.0, b1=0.0)
    step = entry.make_step(net, optimizer)

    def wrapped(*arguments):
        _, moments, loss = step(*arguments)
        return loss, moments[0].mu

    ours = in_jax(wrapped, net.params, optimizer.init(net.params), batch)
    return {"torch": native, "crossgrad": ours}


def decoders(source):
    """The decoder as the source would write it, and wrapped."""
    import jax
    import pytensor.tensor as pt

    decoder = program("decoder_posterior").train_decoder()
    weights = weights_of(decoder)
    label, tanh, sigmoid = {
        "jax": ("JAX", jax.numpy.tanh, jax.nn.sigmoid),
        "pytensor": ("PyTensor", pt.tanh, pt.sigmoid),
    }[source]
    found = {label: lambda code: sigmoid(perceptron(weights, code, tanh))}
    if source == "jax":
        found["crossgrad"] = cg.wrap(source, "torch", route="fused")(decoder)
    return found | {"crossgrad, called back": cg.wrap(source, "torch")(decoder)}


CODES = np.random.default_rng(0).normal(size=(100, 4))


def numpyro_decoder():
    """The log density at each of `CODES`, in a compiled loop like the sampler's. Needs 64 bits."""
    import jax
    from numpyro.infer.util import log_density

    entry = program("decoder_posterior")

    def step(decode):
        arguments = decode, entry.DIGITS[0, : entry.SEEN]
        density = lambda code: log_density(entry.numpyro_model, arguments, {}, {"code": code})[0]
        return in_jax(jax.jit(lambda codes: jax.lax.map(jax.value_and_grad(density), codes)), CODES)

    return {label: step(decode) for label, decode in decoders("jax").items()}


def pymc_decoder():
    """The same, with the function that PyMC's sampler calls."""
    entry = program("decoder_posterior")

    def step(decode):
        model = entry.pymc_model(decode, entry.DIGITS[0, : entry.SEEN])
        density = model.logp_dlogp_function(ravel_inputs=True)
        density.set_extra_values({})
        return lambda: list(map(np.array, zip(*map(density, CODES))))

    return {label: step(decode) for label, decode in decoders("pytensor").items()}


def mitsuba_textures():
    import drjit as dr
    import mitsuba as mi

    entry = program("mitsuba_textures")
    painter, goals = entry.Painter(), entry.render(entry.STYLES, seed=0)
    features = mi.TensorXf(painter.features.flatten(0, 1).numpy())
    pictures = [mi.TensorXf(goal.numpy()) for goal in goals]
    weights = list(map(mi.TensorXf, weights_of(painter)))
    dr.enable_grad(weights)

    def native():
        dr.clear_grad(weights)
        colours = dr.rcp(1 + dr.exp(-perceptron(weights, features, dr.tanh)))
        textures = [
            dr.reshape(colours[:, 3 * style : 3 * style + 3], (entry.TEXELS, entry.TEXELS, 3))
            for style in range(len(pictures))
        ]
        dr.eval(textures)
        total = 0
        # Mitsuba reads the scene again for a derivative, so each must precede the next render.
        for texture, goal in zip(textures, pictures):
            leaf = dr.detach(texture)
            dr.enable_grad(leaf)
            entry.params[entry.WALL] = leaf
            entry.params.update()
            image = mi.render(entry.scene, entry.params, spp=8, seed=1)
            loss = dr.mean(dr.square(image - goal), axis=None) / len(pictures)
            dr.backward(loss)
            dr.set_grad(texture, leaf.grad)
            total += dr.detach(loss)
        dr.backward_to(weights)
        return [total.numpy(), *(weight.grad.numpy() for weight in weights)]

    ours = in_torch(painter, lambda: entry.loss_of(painter, goals, 1))
    return {"Dr.Jit": native, "crossgrad": ours}

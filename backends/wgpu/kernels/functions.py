"""The elementary functions in WGSL, as libm is to the CPU's kernels and libdevice to CUDA's.

Vulkan promises little of the built-in ones: log and sin have only an absolute error bound, sin none at all
beyond pi, and special values are undefined. These rest on exp2 over [-1/2, 1/2] and on integer arithmetic.
Special values are told by their bits, and nothing relies on a rounding that a driver may optimise away.
"""

import re

PREFIX = "gk_"

_SOURCE = """
fn gk_magnitude(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn gk_with_sign(x: f32, sign: u32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ (sign & 0x80000000u)); }

// Returns y, or x if that is a NaN.
fn gk_keep_nan(x: f32, y: f32) -> f32 {
  return bitcast<f32>(select(bitcast<u32>(y), bitcast<u32>(x), gk_magnitude(x) > 0x7f800000u));
}

// 2 ^ (whole + fraction). The scale has two factors so that it can reach zero and infinity.
fn gk_scaled_exp2(whole: f32, fraction: f32) -> f32 {
  let n = i32(whole);
  let half = n >> 1u;
  let scaled = bitcast<f32>(bitcast<i32>(exp2(fraction)) + (half << 23u));
  return scaled * bitcast<f32>((n - half + 127) << 23u);
}

fn gk_exp(x: f32) -> f32 {
  let bounded = clamp(x, -110.0, 90.0);
  let n = round(bounded * 1.442695041);
  let rest = fma(n, -0.693359375, bounded);
  return gk_keep_nan(x, gk_scaled_exp2(n, fma(rest, 1.442695041, n * 3.061318664e-04)));
}

// log((1 + s) / (1 - s)) for |s| < 0.172.
fn gk_log_ratio(s: f32) -> f32 {
  let z = s * s;
  return s * (2.0 + z * (0.666666667 + z * (0.4 + z * (0.285714286 + z * 0.222222222))));
}

// The power of two nearest a positive finite number, and the natural logarithm of what is left.
fn gk_split_log(bits: u32) -> vec2<f32> {
  let tiny = bits < 0x00800000u;
  let normal = bitcast<i32>(select(bits, bitcast<u32>(f32(bits)), tiny));
  let e = (normal - 0x3f3504f3) >> 23u;
  let m = bitcast<f32>(normal - (e << 23u));
  return vec2(f32(e - select(0, 149, tiny)), gk_log_ratio((m - 1.0) / (m + 1.0)));
}

fn gk_log(x: f32) -> f32 {
  let bits = bitcast<u32>(x);
  let parts = gk_split_log(bits);
  var y = bitcast<u32>(fma(parts.x, 0.693147181, parts.y));
  y = select(y, 0x7fc00000u, bits > 0x7f800000u);
  y = select(y, bits, bits == 0x7f800000u);
  return bitcast<f32>(select(y, 0xff800000u, gk_magnitude(x) == 0u));
}

fn gk_log1p(x: f32) -> f32 {
  return select(gk_log(1.0 + x), gk_log_ratio(x / (2.0 + x)), gk_magnitude(x) < 0x3e947ae1u);
}

fn gk_pow(a: f32, b: f32) -> f32 {
  let base = gk_magnitude(a);
  let power = gk_magnitude(b);
  if (power == 0u || bitcast<u32>(a) == 0x3f800000u) { return 1.0; }
  if (bitcast<u32>(b) == 0x3f800000u) { return a; }
  if (bitcast<u32>(b) == 0x40000000u) { return a * a; }
  if (bitcast<u32>(b) == 0x40400000u) { return a * a * a; }
  let whole = power >= 0x4b000000u || floor(b) == b;
  let odd = whole && power < 0x4b800000u && (i32(b) & 1) == 1;
  let parts = gk_split_log(base);
  let rest = parts.y * 1.442695041;
  var y: u32;
  if (base > 0x7f800000u || power > 0x7f800000u || (!whole && bitcast<u32>(a) - 0x80000001u < 0x7f7fffffu)) {
    y = 0x7fc00000u;
  } else if (base == 0x3f800000u) {
    y = base;
  } else if (base == 0u || base == 0x7f800000u || power == 0x7f800000u || abs(b * (parts.x + rest)) > 200.0) {
    y = select(0u, 0x7f800000u, (base > 0x3f800000u) == (bitcast<i32>(b) > 0));
  } else {
    // The upper half of b times the exponent is exact.
    let upper = bitcast<f32>(bitcast<u32>(b) & 0xfffff000u);
    let exact = upper * parts.x;
    let fraction = fract(exact) + fma(b - upper, parts.x, b * rest);
    y = bitcast<u32>(gk_scaled_exp2(floor(exact) + round(fraction), fraction - round(fraction)));
  }
  return gk_with_sign(bitcast<f32>(y), select(0u, bitcast<u32>(a), odd));
}

fn gk_tanh(x: f32) -> f32 {
  let size = min(abs(x), 20.0);
  let z = size * size;
  let near = size * ((945.0 + z * (105.0 + z)) / (945.0 + z * (420.0 + z * 15.0)));
  let far = 1.0 - 2.0 / (exp2(size * 2.885390082) + 1.0);
  return gk_keep_nan(x, gk_with_sign(select(far, near, size < 0.7), bitcast<u32>(x)));
}

// Least-squares fits of erf(x) / x below 1, and of log(erfc(x)) above.
fn gk_erf(x: f32) -> f32 {
  let size = min(abs(x), 4.0);
  let z = size * size;
  let near = size * (1.12837917 + z * (-0.376126299 + z * (0.112836257 + z * (-0.026855398
    + z * (0.00519121485 + z * (-0.000803480944 + z * 7.9333514e-05))))));
  let t = size - 1.0;
  let tail = -1.84960552 + t * (-2.63896621 + t * (-0.843126747 + t * (-0.0414619634
    + t * (0.00981661493 + t * (-0.00176506033 + t * 0.000167899348)))));
  let far = 1.0 - exp2(tail * 1.442695041);
  return gk_keep_nan(x, gk_with_sign(select(far, near, size < 1.0), bitcast<u32>(x)));
}

// The upper word of a * b, for a below 2 ^ 24.
fn gk_multiply_high(a: u32, b: u32) -> u32 {
  let low = (a & 0xffffu) * (b & 0xffffu);
  let middle = (a & 0xffffu) * (b >> 16u) + (low >> 16u);
  let other = (a >> 16u) * (b & 0xffffu) + (middle & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}

// sin(|x| + quarters * pi / 2). The angle is reduced in integers, against 96 bits of 2 / pi.
fn gk_turn(x: f32, quarters: u32) -> f32 {
  let bits = gk_magnitude(x);
  var digits = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
    0xfe5163abu);
  let first = max(bits >> 23u, 120u) - 120u;
  let at = first >> 5u;
  let words = vec4(digits[at], digits[at + 1u], digits[at + 2u], digits[at + 3u]);
  let window = (words.xyz << vec3(first & 31u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - (first & 31u)));
  let mantissa = (bits & 0x7fffffu) | 0x800000u;
  let carried = gk_multiply_high(mantissa, window.z);
  let low = mantissa * window.y + carried;
  let high = mantissa * window.x + gk_multiply_high(mantissa, window.y) + u32(low < carried);
  let left = f32(bitcast<i32>((high << 2u) | (low >> 30u))) + f32(low << 2u) * 2.328306437e-10;
  let small = bits < 0x3f490fdbu;
  let r = select(left * 3.657295198e-10, abs(x), small);
  let quadrant = select((high + 0x20000000u) >> 30u, 0u, small) + quarters;
  let z = r * r;
  let sine = r + r * z * (-0.166666667 + z * (8.33333333e-3 + z * (-1.98412698e-4 + z * 2.75573192e-6)));
  let cosine = 1.0 + z * (-0.5 + z * (4.16666667e-2 + z * (-1.38888889e-3
    + z * (2.48015873e-5 - z * 2.75573192e-7))));
  let y = gk_with_sign(select(sine, cosine, (quadrant & 1u) == 1u), quadrant << 30u);
  return bitcast<f32>(select(bitcast<u32>(y), 0x7fc00000u, bits >= 0x7f800000u));
}

fn gk_sin(x: f32) -> f32 { return gk_with_sign(gk_turn(x, 0u), bitcast<u32>(x)); }

fn gk_cos(x: f32) -> f32 { return gk_turn(x, 1u); }
"""

_CALL = re.compile(rf"\b{PREFIX}\w+")
_DEFINITIONS = {_CALL.findall(text)[0]: text for text in _SOURCE.strip().split("\n\n")}


def link(kernel: str) -> str:
    """The kernel's source, followed by the functions that it needs."""
    needed = set(_CALL.findall(kernel))
    for name, text in reversed(_DEFINITIONS.items()):
        if name in needed:
            needed.update(_CALL.findall(text))
    return "\n".join([kernel, *(text for name, text in _DEFINITIONS.items() if name in needed)])

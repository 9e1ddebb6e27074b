"""The C header of a shared library, and users' text as C."""

import string

from ..module.contents import Contents, Port
from ..module.routes import served, show

_PLAIN = frozenset((string.ascii_letters + string.digits + " _.,:;-+=()[]").encode())

FIRST_WORDS = "/* Written by gradkiln"

_HEADER = """\
$first_words for $target. The library holds the code and the weights.
 *
$listing
 *
 * Arrays lie in the host's memory, dense and row-major, of float or int32_t. A bool is an int32_t of 0 or 1.
 * Names are UTF-8.
 */
#ifndef ${NAME}_H_
#define ${NAME}_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${NAME}_SIZES = $sizes, ${NAME}_INPUTS = $inputs, ${NAME}_OUTPUTS = $outputs };

typedef enum {
  ${NAME}_OK,
  ${NAME}_BAD_ARGUMENT,
  ${NAME}_NO_MEMORY,
  ${NAME}_WRONG_PROCESSOR,
  ${NAME}_SIZES_NOT_BUILT,
  ${NAME}_OUT_OF_RANGE,
  ${NAME}_UNKNOWN_WEIGHT,
  ${NAME}_WRONG_COUNT,
  ${NAME}_NO_DRIVER,
  ${NAME}_DEVICE_FAILED,
  ${NAME}_FORKED
} ${name}_status;

/* Calls on one model take turns, but none may overlap its close. Models are independent of each other. */
typedef struct ${name}_model ${name}_model;

/* `threads` counts the caller, and is from 1 to $most_threads. A library for a GPU starts none. */
${name}_status ${name}_open(${name}_model **model, int threads);
void ${name}_close(${name}_model *model);

/* `sizes` has the value of each named size, and may be NULL if there is none. */
${name}_status ${name}_run(${name}_model *model, const int64_t *sizes, const void *const *inputs,
    void *const *outputs);

/* The elements of an array at those sizes, or -1 if it does not exist or they are not served. */
int64_t ${name}_input_elements(int index, const int64_t *sizes);
int64_t ${name}_output_elements(int index, const int64_t *sizes);

/* NULL past the last. An output with no name has "". */
const char *${name}_size_name(int index);
const char *${name}_input_name(int index);
const char *${name}_output_name(int index);

/* Copies the `count` values of one weight, in the Graph's layout. */
${name}_status ${name}_set_weight(${name}_model *model, const char *name, const float *values, int64_t count);

const char *${name}_message(${name}_status status);

#ifdef __cplusplus
}
#endif

#endif
"""


def _escaped(text: str) -> str:
    """Safe in a string and in a comment: no quote, slash, star, trigraph or line break is left."""
    return "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode(errors="surrogatepass"))


def literal(text: str) -> str:
    return f'"{_escaped(text)}"'


def header(contents: Contents, name: str, most_threads: int) -> str:
    def ports(kind: str, found: tuple[Port, ...]) -> list[str]:
        return [
            f"{kind}[{n}]  {literal(port.name or '')}  {port.dtype}{_escaped(show(port.shape))}"
            for n, port in enumerate(found)
        ]

    lines = [
        f"sizes[{n}]  {literal(size)}  {values}" for n, (size, values) in enumerate(served(contents).items())
    ]
    lines += ports("inputs", contents.inputs) + ports("outputs", contents.outputs)
    return string.Template(_HEADER).substitute(
        first_words=FIRST_WORDS,
        name=name,
        NAME=name.upper(),
        target=contents.target,
        listing="\n".join(f" *   {line}" for line in lines),
        sizes=len(contents.variants[0].sizes),
        inputs=len(contents.inputs),
        outputs=len(contents.outputs),
        most_threads=most_threads,
    )

// Reading the packets that `packets.py` writes: JSON, followed by the floats of its arrays.

/** @param {Uint8Array} bytes */
export function unpack(bytes) {
  const length = new DataView(bytes.buffer).getUint32(0, true), planes = bytes.subarray(4 + length);
  const floats = new Float64Array(planes.length / 8), floatBytes = new Uint8Array(floats.buffer);
  for (let plane = 0, from = 0; plane < 8; plane++) {
    for (let to = plane; to < floatBytes.length; to += 8) floatBytes[to] = planes[from++];
  }
  const text = new TextDecoder().decode(bytes.subarray(4, 4 + length));
  return JSON.parse(text, (_, value) => value?.$floats ? floats.subarray(...value.$floats) : value);
}

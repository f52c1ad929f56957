// Node draws the bytes of many UUIDs and integers at once, and each clone of this process would hand out the same ones.
'use strict';

const own = `--require ${__filename} `;
if (process.env.NODE_OPTIONS === own) {
  delete process.env.NODE_OPTIONS;
} else if (process.env.NODE_OPTIONS) {
  process.env.NODE_OPTIONS = process.env.NODE_OPTIONS.replace(own, '');
}

if (process.versions.openssl) {
  const crypto = require('crypto');
  const { randomUUID: cachedUUID, randomInt: cachedInt, randomBytes, webcrypto } = crypto;
  const UNCACHED = { disableEntropyCache: true };
  const LIMIT = 2 ** 48 - 1;

  const below = (range) => {
    for (;;) {
      const number = randomBytes(6).readUIntBE(0, 6);
      if (number < LIMIT - (LIMIT % range)) return number % range;
    }
  };

  // Node's own functions are still called, for their checks of the arguments and their timing of the callback.
  if (cachedInt) {
    crypto.randomInt = function randomInt(first, second, third) {
      const hasMin = second !== undefined && typeof second !== 'function';
      const [min, max, callback] = hasMin ? [first, second, third] : [0, first, second];
      const draw = () => min + below(max - min);
      if (typeof callback !== 'function') {
        cachedInt(first, second, third);
        return draw();
      }
      const finish = (error) => (error ? callback(error) : callback(error, draw()));
      return hasMin ? cachedInt(min, max, finish) : cachedInt(max, finish);
    };
  }
  if (cachedUUID) {
    crypto.randomUUID = function randomUUID(options) {
      if (options !== undefined) cachedUUID(options);
      return cachedUUID(UNCACHED);
    };
  }
  if (webcrypto && webcrypto.randomUUID) {
    Object.getPrototypeOf(webcrypto).randomUUID = function randomUUID() {
      return cachedUUID(UNCACHED);
    };
  }
}
